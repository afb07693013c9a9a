"""The errors that every layer of rnnx shares."""


class DeviceError(RuntimeError):
    """A device cannot be used, or cannot do what was asked. The message gives the cause and the cure.

    Example:
        ```python
        import rnnx

        try:
            chosen = rnnx.device("opencl:no such card")
        except rnnx.DeviceError as error:
            print(error)
            chosen = rnnx.device("numpy")
        ```
    """


class SettingError(DeviceError):
    """An environment variable has a bad value. `auto` does not hide this by moving on to another device."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A device has no room for an array. Either base class catches it."""


class DTypeError(TypeError, ValueError):
    """A tensor has the wrong dtype. Either base class catches it."""


class RangeError(IndexError, ValueError):
    """An index or an axis is out of range. Either base class catches it."""
