"""Everything that depends on the operating system. `posix` describes each function."""

import sys

from nandbg._base.platform.common import *  # noqa: F403

if sys.platform == "win32":
    from nandbg._base.platform.windows import *  # noqa: F403
    from nandbg._base.platform.windows_files import *  # noqa: F403
else:
    from nandbg._base.platform.posix import *  # noqa: F403
    from nandbg._base.platform.posix_child import *  # noqa: F403
