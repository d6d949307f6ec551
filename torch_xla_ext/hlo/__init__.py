"""Pure functions from a description of a collective to an HLO module. Nothing here runs."""

from torch_xla_ext.hlo.builder import Array
from torch_xla_ext.hlo.programs import Collective, Convert, Program, Regroup, only_all_reduces

__all__ = ["Array", "Collective", "Convert", "Program", "Regroup", "only_all_reduces"]
