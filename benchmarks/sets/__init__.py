"""Each module here is a set of that name, with a function `cases() -> Cases`."""
