"""Mixture of experts. Rows are sorted by expert, so a step reads each chosen expert once."""

from dataclasses import dataclass

from vlmc_compiler.kernels.emitter import Emitter, Kernel
from vlmc_compiler.kernels.matmul import Product, TileWriter
from vlmc_compiler.kernels.numerics import LOG2_E, exp2, sigmoid
from vlmc_compiler.kernels.values import F32


@dataclass(frozen=True)
class Route(Kernel):
    """(live, scores) -> (sorted live, sources, batches, places, shares).

    A row's i-th choice becomes sorted row places[row, i] and counts for shares[row, i].
    `batches` is their number, then (expert, start, stop) for each expert that has rows.
    """

    name = "route"
    experts: int
    chosen: int

    @property
    def groups_per_worker(self) -> int:
        return 0

    def emit(self, k: Emitter) -> None:
        live, scores = k.binding("i32").index(0), k.binding()
        sorted_live, sources, batches, places = (k.binding("i32") for _ in range(4))
        shares = k.binding()
        remaining, cursor = k.scratch(self.experts), k.scratch(self.experts, "i32")
        for expert in k.range(0, self.experts):
            cursor[expert] = k.index(0)

        for row in k.range(0, live):
            for at, count in k.chunks(self.experts):
                remaining.store(at, scores.load(row * (self.experts + 1) + at, count), count)
            first = row * self.chosen
            for choice in k.range(first, first + self.chosen):
                best, winner = k.variable(remaining[0]), k.variable(k.index(0))
                for expert in k.range(1, self.experts, carry=[best, winner]):
                    winner.set((remaining[expert] > best.value).select(expert, winner.value))
                    best.set(best.value.max(remaining[expert]))
                remaining[winner.value] = k.constant(float("-inf"), F32)
                cursor[winner.value] = cursor[winner.value] + 1
                places[choice], shares[choice] = winner.value, best.value
            weights = [
                exp2((shares[first + i] - shares[first]) * LOG2_E) for i in range(self.chosen)
            ]
            mass = sum(weights[1:], weights[0])
            for i, weight in enumerate(weights):
                shares[first + i] = weight / mass

        used, start = k.variable(k.index(0)), k.variable(k.index(0))
        for expert in k.range(0, self.experts, carry=[used, start]):
            stop = start.value + cursor.index(expert)
            for field, value in enumerate((expert, start.value, stop), 1):
                batches[3 * used.value + field] = value  # the next one overwrites an empty batch
            cursor[expert] = start.value
            used.set((stop > start.value).select(used.value + 1, used.value))
            start.set(stop)
        batches[0], sorted_live[0] = used.value, start.value

        for choice in k.range(0, live * self.chosen):
            expert = places.index(choice)
            place = cursor.index(expert)
            places[choice], sources[place], cursor[expert] = place, choice // self.chosen, place + 1


@dataclass(frozen=True)
class ExpertMatmul(Kernel):
    """(batches, sorted rows, weights) -> sorted rows."""

    name = "expert_matmul"
    product: Product

    def emit(self, k: Emitter) -> None:
        batches, x = k.binding("i32"), k.binding(self.product.rows_in.element)
        write_tile, tiles = TileWriter(k, self.product), self.product.matrix.tiles
        for item in k.share(batches.index(0) * tiles):
            expert, start, stop = (batches.index(item // tiles * 3 + field) for field in (1, 2, 3))
            write_tile(x, start, stop, item % tiles, expert)


@dataclass(frozen=True)
class Combine(Kernel):
    """(live, sorted rows, places, shares, scores, shared, residual) -> rows."""

    name = "combine"
    route: Route
    width: int

    @property
    def groups_per_worker(self) -> int:
        return 1

    def emit(self, k: Emitter) -> None:
        experts, chosen, width = self.route.experts, self.route.chosen, self.width
        live, routed, places = k.binding("i32"), k.binding(), k.binding("i32")
        shares, scores, shared, residual, out = (k.binding() for _ in range(5))
        for row in k.share(live.index(0)):
            gate = sigmoid(scores[row * (experts + 1) + experts])
            choices = [row * chosen + i for i in range(chosen)]
            terms = [(routed + places.index(choice) * width, shares[choice]) for choice in choices]
            for at, count in k.chunks(width):
                y = shared.load(row * width + at, count) * gate
                for source, share in terms:
                    y = source.load(at, count).fma(share, y)
                out.store(row * width + at, y + residual.load(row * width + at, count), count)
