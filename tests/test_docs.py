"""Runs the Python blocks of each Markdown page as one program, and checks the API docstrings."""

import inspect
import pathlib
import pkgutil
import re

import pytest

ROOT = pathlib.Path(__file__).parents[1]
CODE_BLOCKS = {
    str(path.relative_to(ROOT)): blocks
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL))
}

# Faster tests elsewhere cover the features of these pages.
SLOW_PAGES = {"README.md", "docs/denoising.md", "docs/few-labels.md", "docs/outliers.md"}
OPTIMIZED_PAGES = SLOW_PAGES | {"docs/functional.md"}


def get_marks(page):
    return [pytest.mark.slow] * (page in SLOW_PAGES) + [pytest.mark.optimized] * (
        page in OPTIMIZED_PAGES
    )


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=get_marks(page)) for page in sorted(CODE_BLOCKS)]
)
def test_page_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(
        compile("\n".join(CODE_BLOCKS[page]), page, "exec", dont_inherit=True),
        {"__name__": "__main__"},
    )


def test_custom_training_loop_is_under_60_lines():
    assert CODE_BLOCKS["docs/functional.md"][0].count("\n") < 60


def list_api_functions(target, member_names=None, include_inherited=False):
    """Yields the functions and methods that mkdocstrings renders for `target`."""
    if not (inspect.isclass(target) or inspect.ismodule(target)):
        function = inspect.unwrap(getattr(target, "__func__", target))
        if inspect.isfunction(function) and function.__module__.startswith("dae_jax"):
            yield function
        return
    if member_names is None:
        member_names = [
            name
            for name in (dir(target) if include_inherited else vars(target))
            if not name.startswith("_")
        ]
        if inspect.ismodule(target):
            member_names = getattr(target, "__all__", None) or [
                name
                for name in member_names
                if getattr(vars(target)[name], "__module__", None) == target.__name__
            ]
    for name in member_names:
        yield from list_api_functions(inspect.getattr_static(target, name, None))


def test_api_functions_document_arguments_and_return_values():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    functions = set()
    for path, options in re.findall(r"^::: (\S+)((?:\n +.*)*)", page, re.MULTILINE):
        match = re.search(r"\bmembers: (?:\[(.*?)\]|false)", options, re.DOTALL)
        member_names = re.findall(r"\w+", match[1] or "") if match else None
        include_inherited = "inherited_members: true" in options
        functions |= {
            *list_api_functions(pkgutil.resolve_name(path), member_names, include_inherited)
        }
    assert functions
    missing_sections = []
    for function in functions:
        signature = inspect.signature(function)
        is_required = {
            "Args": bool(signature.parameters.keys() - {"self", "cls"}),
            "Returns|Yields": signature.return_annotation not in (None, "None"),
        }
        missing_sections += [
            f"{function.__module__}.{function.__qualname__}: {section}"
            for section in filter(is_required.get, is_required)
            if not re.search(rf"^({section}):$", inspect.getdoc(function) or "", re.MULTILINE)
        ]
    assert not missing_sections, "\n".join(sorted(missing_sections))
