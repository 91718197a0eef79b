"""An error as a toast."""

from textual.dom import DOMNode

from redkiln.app.common.display import printable


def notify_error(node: DOMNode, error: Exception) -> None:
    node.app.notify(printable(str(error)), severity="error", markup=False, timeout=15)
