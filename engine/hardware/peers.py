"""Whether another PC lends its GPU at an address. llama.cpp would wait for ever for one that is busy or silent."""

import socket
import struct
from collections.abc import Sequence

from redkiln.engine.common.errors import EngineFailure, RedkilnError

LOST_PEER_EXIT_CODE = 75
_PATIENCE_S = 5.0
# The greeting of llama.cpp's RPC protocol: a command and a size, answered with a size and a version.
_HELLO, _CAPABILITIES, _PROTOCOL = 14, 24, 10
_CHECK = "Check that `redkiln share` runs there, and that the SSH tunnel is open."


class PeerLost(EngineFailure):
    def __init__(self, addresses: Sequence[str] = ()) -> None:
        which = f"the PC at {' and '.join(addresses)}" if addresses else "another PC"
        cause = f"The connection to {which}, which holds a part of the model, was lost."
        super().__init__(cause, f"{_CHECK} Then try again.")


class _Silent(RedkilnError):
    pass


def greet(address: str, patience_s: float = _PATIENCE_S) -> None:
    """Through a tunnel anything connects, so only an answer counts."""
    host, _, port = address.partition(":")
    try:
        with socket.socket(socket.AF_INET) as peer:
            peer.settimeout(patience_s)
            peer.connect((host, int(port)))
            peer.sendall(struct.pack("<BQ", _HELLO, _CAPABILITIES) + bytes(_CAPABILITIES))
            with peer.makefile("rb") as answers:
                answer = answers.read(12 + _CAPABILITIES)
    except TimeoutError as error:
        raise _Silent(f"The PC at {address} does not answer.", f"It serves one model at a time. {_CHECK}") from error
    except (OSError, UnicodeError) as error:
        raise RedkilnError(f"Cannot reach {address}: {getattr(error, 'strerror', None) or error}.", _CHECK) from error
    if not answer:
        raise RedkilnError(f"Nothing is shared at {address}.", _CHECK)
    if not answer.startswith(struct.pack("<QB", 4 + _CAPABILITIES, _PROTOCOL)):
        cause = f"What answers at {address} is not `redkiln share`, or is another version."
        raise RedkilnError(cause, "Check the port, and run the same version of redkiln on both PCs.")


def named_peers(failure: RedkilnError, addresses: Sequence[str]) -> RedkilnError:
    """llama.cpp does not say which one it lost. One that is silent may only be finishing our last step."""
    if not isinstance(failure, PeerLost):
        return failure
    gone = []
    for address in addresses:
        try:
            greet(address, patience_s=1)
        except RedkilnError as error:
            gone += [] if isinstance(error, _Silent) else [address]
    return PeerLost(addresses if len(addresses) == 1 else gone)
