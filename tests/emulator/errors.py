"""What the emulator raises, besides the errors that it copies from CuPy."""


class CompileError(RuntimeError):
    """g++ rejected a kernel."""


class KernelFault(RuntimeError):
    """A kernel did something that is undefined on a GPU."""


class OutOfMemoryError(MemoryError):
    """Stands for `cupy.cuda.memory.OutOfMemoryError`."""


class CUDARuntimeError(RuntimeError):
    """A call of the driver failed, which here is always for lack of memory."""

    status = 2
