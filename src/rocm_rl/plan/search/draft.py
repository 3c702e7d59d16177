"""A job whose layout is still open. The workarounds depend on the layout, so it has none yet."""

from dataclasses import dataclass, replace

from rocm_rl.config.flags import Flags, without
from rocm_rl.plan.layout import Layout
from rocm_rl.plan.workarounds import Workarounds, Workload, find_workarounds


@dataclass(frozen=True)
class Draft:
    """A job's flags with the host's defaults, and what the fault catalogue needs to know of it."""

    layout: Layout
    workload: Workload

    def with_flags(self, change: Flags) -> "Draft":
        """Return the job as if its user had also given these flags."""
        layout = self.layout.with_flags(change)
        user_flags = self.workload.user_flags | change
        return Draft(layout, replace(self.workload, flags=layout.flags, user_flags=user_flags))

    def without_flags(self, names: tuple[str, ...]) -> "Draft":
        flags = without(self.layout.flags, names)
        user_flags = without(self.workload.user_flags, names)
        workload = replace(self.workload, flags=flags, user_flags=user_flags)
        return Draft(replace(self.layout, flags=flags), workload)

    def with_workarounds(self) -> tuple[Layout, Workarounds]:
        workarounds = find_workarounds(self.workload, self.layout.host)
        flags = workarounds.applied_to(self.layout.flags)
        return replace(self.layout, flags=flags), workarounds
