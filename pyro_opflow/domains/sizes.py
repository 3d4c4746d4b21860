"""How large a function may be."""

MAX_VALUES = 2**16
MAX_DENSE = 4096  # For a dense covariance, memory grows with the square, and time with the cube.


def check_size(count: int) -> None:
    if count > MAX_VALUES:
        raise ValueError(
            f"a function has {count:,} values, and the limit is {MAX_VALUES:,}: use a coarser grid"
        )


def check_dense(count: int, job: str, what: str = "values a function") -> None:
    if count > MAX_DENSE:
        raise ValueError(f"{job} at most {MAX_DENSE:,} {what}, not {count:,}")
