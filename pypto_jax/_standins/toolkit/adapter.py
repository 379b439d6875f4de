"""`impl.util.platform_adapter`, through which the vendor's operators import the toolkit."""

from ... import tik
from . import checks as para_check
from . import platform as tbe_platform
from . import registry as tbe_context
from .registry import register_operator

__all__ = ["para_check", "register_operator", "tbe_context", "tbe_platform", "tik"]
