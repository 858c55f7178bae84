"""Test errors in percent from Vincent, Larochelle, Bengio and Manzagol (2008), Table 1."""

_METHODS = ("svm-rbf", "svm-poly", "dbn-1", "dbn-3", "saa-3", "sda-3")
_ERRORS_BY_DATASET = {
    "basic": (3.03, 3.69, 3.94, 3.11, 3.46, 2.80),
    "rot": (11.11, 15.42, 14.69, 10.30, 10.30, 10.29),
    "bg-rand": (14.58, 16.62, 9.80, 6.73, 11.28, 10.38),
    "bg-img": (22.61, 24.01, 16.15, 16.31, 23.00, 16.68),
    "rot-bg-img": (55.18, 56.41, 52.21, 47.39, 51.93, 44.49),
    "rect": (2.15, 2.15, 4.71, 2.60, 2.41, 1.99),
    "rect-img": (24.04, 24.05, 23.69, 22.50, 24.05, 21.59),
    "convex": (19.13, 19.82, 19.92, 18.63, 18.41, 19.06),
}
PUBLISHED_ERRORS = {
    name: dict(zip(_METHODS, row, strict=True)) for name, row in _ERRORS_BY_DATASET.items()
}
# The published deep belief networks had Bernoulli visible units on these datasets, and
# truncated-exponential visible units on the other datasets.
NEARLY_BINARY_DATASETS = ("basic", "rect", "convex")
