"""Opens the pickles and state dicts of release 0.1. Nothing else in shardemb imports this.

Checkpoints of `shardemb.save`, exports and plan files need none of it.
"""

from shardemb.migrate.pickles import load
from shardemb.migrate.state_dicts import load_state_dicts

__all__ = ["load", "load_state_dicts"]
