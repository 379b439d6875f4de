"""The one call of the runtime library, `acl`, that operators make."""

from ..._ascend.chips import current_soc

__all__ = ["get_soc_name"]


def get_soc_name() -> str:
    return current_soc().name
