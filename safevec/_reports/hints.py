"""Known causes of crashes, recognised from what a process left behind."""

import re
import sys

OPENMP = (
    "Two OpenMP runtimes are loaded in one process. Install numpy, torch and the simulator from one source "
    "(all pip, or all conda-forge); `safevec doctor` lists the runtimes. KMP_DUPLICATE_LIB_OK=TRUE only "
    "hides the clash."
)
if sys.platform == "linux":
    NO_DISPLAY = (
        "There is no display or OpenGL context. Render off screen with env_vars={'MUJOCO_GL': 'egl'} (or "
        "'osmesa'; for pygame, {'SDL_VIDEODRIVER': 'dummy'}), or run under `xvfb-run -a`."
    )
else:  # MuJoCo refuses EGL and OSMesa on macOS and Windows.
    NO_DISPLAY = (
        "There is no display or OpenGL context. Run it in a desktop session, with MUJOCO_GL unset. pygame can do "
        "without one, given env_vars={'SDL_VIDEODRIVER': 'dummy'}."
    )
OUT_OF_MEMORY = (
    "It ran out of memory. Use fewer environments, or replace workers that leak with max_memory= or recycle_after=."
)
KILLED = (
    "SIGKILL comes from outside, most often from the kernel when it is out of memory (see `dmesg`). "
    "Workers that leak can be replaced in time with max_memory= or recycle_after=."
)
_BY_TEXT = (
    (r"OMP: Error #1[35]\b|multiple copies of the OpenMP|lib(i?omp|gomp)\S* already initialized", OPENMP),
    (r"\bMemoryError|bad_alloc|out of memory|cannot allocate memory", OUT_OF_MEMORY),
    (
        r"address already in use|EADDRINUSE|WinError 10048|UnityWorkerInUse|port .{0,30}in use|failed to bind",
        "A port is in use. Take it from env_context().port (for Unity, .base_port and .worker_id), which is "
        "free and new after each crash.",
    ),
    (
        r"DISPLAY environment|open (X )?display|connect to (X server|display)|NoSuchDisplay|GLFWError|"
        r"gladLoadGL|OpenGL (context|platform)|GLX|EGLError|eglInitialize|EGL device|no available video device",
        NO_DISPLAY,
    ),
    (
        r"DLL not found|entry point not found|DLL failed to start|DLL load failed",
        "A DLL is missing, or of another version. Install the Visual C++ runtime, and give the simulator's folder to "
        "os.add_dll_directory in the factory.",
    ),
    (r"too many open files", "It ran out of file descriptors. Raise `ulimit -n`, or pack with n_workers=."),
)


def hint_from_text(text: str) -> str | None:
    """Return the advice for a known error message, if this text has one."""
    return next((hint for pattern, hint in _BY_TEXT if re.search(pattern, text, re.IGNORECASE)), None)


def hint_for(cause: str, operation: str, stderr: str) -> str | None:
    """Return the advice for a crash, if there is any."""
    if known := hint_from_text(cause) or hint_from_text(stderr):
        return known
    if cause == "SIGKILL":
        return KILLED
    if cause.startswith("time-out"):
        option = "start_timeout" if operation in ("start", "build") else "step_timeout"
        return f"The stack shows where it hung. If it was only slow, raise {option}."
    if operation == "render" and (cause.startswith("SIG") or "access violation" in cause):
        return f"A signal in render usually comes from the graphics driver. If so: {NO_DISPLAY}"
    if re.search(r"access violation|heap corruption|stack overrun|uncaught C\+\+", cause):
        return (
            "Native code has failed, as in a segfault. The stack shows the call; recordings= can make it happen again."
        )
    if "stack overflow" in cause:
        return "The stack, which is small on Windows, ran out. Look for a runaway recursion."
    return None
