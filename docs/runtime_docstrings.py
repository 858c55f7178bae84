"""A Griffe extension for the docstrings that `Config` and the estimators generate on import."""

import griffe


class RuntimeDocstrings(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **_: object) -> None:
        if cls.docstring and cls.module.name in ("config", "estimators"):
            cls.docstring.value = griffe.dynamic_import(cls.path).__doc__
