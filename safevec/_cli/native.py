"""The native libraries in a process, and what they say about a crash."""

import os
import re
from collections.abc import Iterable

_OPENMP = re.compile(r"^(libiomp5|libomp|libgomp|vcomp)", re.IGNORECASE)
_NOTABLE = re.compile(
    r"omp|mkl|blas|libtorch|libcud|nvidia|libE?GL|mesa|gallium|glfw|SDL|mujoco|grpc|cv2|Qt|tensorflow|jaxlib",
    re.IGNORECASE,
)


def is_library(path: str) -> bool:
    """Return whether a path names a native library, on any system."""
    return bool(re.search(r"\.(so(\.\d+)*|dylib|dll|pyd)$", path))


def openmp_runtimes(paths: Iterable[str]) -> list[str]:
    """Return the OpenMP runtimes among some libraries."""
    return sorted({path for path in paths if _OPENMP.match(os.path.basename(path))})


def runtimes_clash(runtimes: list[str]) -> bool:
    """Copies of GNU's runtime get along. Intel's and LLVM's abort beside each other, and are unsafe beside GNU's."""
    # On Windows, torch brings stubs beside Intel's, and Microsoft's gets along with both.
    names = [name for name in map(os.path.basename, runtimes) if not re.match("libiompstubs|vcomp", name, re.I)]
    return len(names) > 1 and not all("gomp" in name for name in names)


def notable(paths: Iterable[str]) -> list[str]:
    """Return the libraries that often cause crashes, and any that is neither the system's nor a package's."""
    usual_places = ("-packages", "lib-dynload", "/usr/lib", "/lib/", "/System/", "\\Windows\\")
    return sorted(
        path
        for path in set(paths)
        if "lib-dynload" not in path
        and (_NOTABLE.search(os.path.basename(path)) or not any(place in path for place in usual_places))
    )
