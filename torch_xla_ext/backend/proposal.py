"""All that follows from an op and the rank's state. A repeated call finds it ready."""

from torch_xla_ext._compat import xla
from torch_xla_ext.backend.decision import Decision, Op, State, decide
from torch_xla_ext.guard.agreement import DIFFERENT, ISOLATED, NO_RUNTIME, Splits, Terms
from torch_xla_ext.hlo.lowering import ALL_TO_ALL
from torch_xla_ext.transport.routing import Route
from torch_xla_ext.transport.transfer import Plan


class Proposal:
    """What this rank brings to the agreement, and the last plan. It holds no tensor."""

    def __init__(self, op: Op, state: State) -> None:
        self.state, self.offer = state, decide(op, state)
        offer, transfer, is_later_step = self.offer, op.transfer, bool(op.call.number)
        self.groups = offer.route.groups if offer.route else ()
        self.seeks_route = bool(transfer) and not (op.route or state.route)
        self.splits: Splits | None = None
        self.terms = Terms()
        if transfer:
            if transfer.lowering is ALL_TO_ALL:
                self.splits = transfer.send, transfer.receive
            slots = (op.claim,) if op.claim else transfer.send + transfer.receive
            # One rank that must launch now, as in DDP's join(), makes all of them launch.
            flags = (0 if offer.fused else ISOLATED) | (0 if xla.runtime_started() else NO_RUNTIME)
            self.terms = Terms(min(slots), max(slots), flags)
        # Whether this rank cannot start the op without hearing from the others.
        needs_terms = not transfer or bool(self.splits) or (self.seeks_route and not is_later_step)
        # The ranks never compare a recorded call: one may record a graph that another replays.
        is_recorded = offer.replayed and offer.fused and not needs_terms
        self.is_numbered = not (op.is_message or is_recorded)
        is_checked = state.options.checks and self.is_numbered and not is_later_step
        self.agrees = needs_terms or is_checked
        self.compares_pending = offer.fused and state.options.checks
        if transfer and self.agrees:
            self.terms = self.terms._replace(form=transfer.form)
        self._last: tuple[object, tuple[Decision, Plan]] | None = None

    def settle(self, op: Op, terms: Terms, found: Route | None) -> tuple[Decision, Plan]:
        """What follows from the agreed terms. `found` is a route that they brought to light."""
        gist = terms[:-1], terms.pending == DIFFERENT
        if not (last := self._last) or last[0] != gist:
            decision = decide(op, self.state, terms, found)
            alike = terms.form != DIFFERENT if terms.form else None
            even, message = terms.narrowest == terms.width, op.call if op.is_message else None
            plan = Plan(terms.width, even, alike, decision.fused, message)
            self._last = last = gist, (decision, plan)
        return last[1]
