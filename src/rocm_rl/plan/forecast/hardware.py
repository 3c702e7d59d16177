"""The time that a GPU takes to compute, to read its memory and to talk to other GPUs."""

from dataclasses import dataclass

from rocm_rl.rocm.host import Host
from rocm_rl.rocm.speeds import EFFICIENCIES, Efficiency, PublishedRates, published_rates

# For a CPU, or a GPU that we do not know. They rank layouts, and no plan shows their seconds.
NOMINAL_RATES = PublishedRates(flops=1e15, memory=4e12, all_links=4e11, one_link=4e11)


@dataclass(frozen=True)
class Group:
    """The ranks of one collective."""

    size: int
    on_node: int  # how many of them share a node

    @classmethod
    def strided(cls, size: int, stride: int, node_gpus: int) -> "Group":
        """Return a group of every `stride`-th rank, where a node has `node_gpus` ranks."""
        return cls(size, on_node=min(size, max(1, node_gpus // stride)))

    @property
    def spans_nodes(self) -> bool:
        return self.on_node < self.size


@dataclass(frozen=True)
class Hardware:
    """One kind of GPU, with the share of its rates that a job reaches."""

    rates: PublishedRates
    efficiency: Efficiency

    @classmethod
    def of_host(cls, host: Host) -> "Hardware":
        rates = published_rates(host.gpu) if host.gpu else None
        efficiency = EFFICIENCIES.get(host.platform, EFFICIENCIES["cuda"])
        return cls(rates or NOMINAL_RATES, efficiency)

    @property
    def memory_rate(self) -> float:
        return self.rates.memory * self.efficiency.weight_bandwidth

    @property
    def host_rate(self) -> float:
        return self.rates.host * self.efficiency.host_bandwidth

    @property
    def network_rate(self) -> float:
        return self.rates.network * self.efficiency.link_bandwidth

    def link_rate(self, ranks: int) -> float:
        """Return the bytes a second that a GPU sends to the others of `ranks` GPUs on its node."""
        links = self.rates.one_link * max(1, ranks - 1)
        return min(links, self.rates.all_links) * self.efficiency.link_bandwidth

    def latency(self, group: Group) -> float:
        """Return the seconds of a collective that moves next to nothing."""
        if group.size == 1:
            return 0
        if group.spans_nodes:
            return self.efficiency.network_latency
        return self.efficiency.collective_latency

    def all_gather(self, total_bytes: float, group: Group) -> float:
        """Return the seconds to gather `total_bytes` on every rank, or to reduce-scatter them."""
        received = total_bytes * (group.size - 1) / group.size
        if not group.spans_nodes:
            return received / self.link_rate(group.size)
        # The rings leave a node through all of its ranks' adapters.
        rate = self.network_rate * group.on_node
        if group.on_node > 1:
            rate = min(rate, self.link_rate(group.on_node))
        return received / rate

    def all_reduce(self, total_bytes: float, group: Group) -> float:
        return 2 * self.all_gather(total_bytes, group)

    def all_to_all(self, rank_bytes: float, group: Group) -> float:
        """Return the seconds in which each rank spreads `rank_bytes` evenly over the group."""
        for_each = rank_bytes / group.size
        within_node = for_each * (group.on_node - 1) / self.link_rate(group.on_node)
        between_nodes = for_each * (group.size - group.on_node) / self.network_rate
        return max(within_node, between_nodes)
