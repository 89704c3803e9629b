"""Writing definitions out where they are read."""

from nautilus.ir.algebra import Definition
from nautilus.ir.build import Rewriter
from nautilus.ir.expr import Expr, Load, Map, Tensor, is_map


class Inliner:
    """Bodies with every definition in `bodies` written out."""

    def __init__(self) -> None:
        self.bodies: dict[Tensor, Definition] = {}

    def __call__(self, expr: Expr) -> Expr:
        def unrounded(node: Expr) -> Expr | None:
            if is_map(node, "cast") and isinstance(loaded := node.args[0], Load) and loaded.tensor in self.bodies:
                body = self.bodies[loaded.tensor].at([rewrite(index) for index in loaded.args])
                return node.with_args((body,))
            return None

        def written_out(node: Expr) -> Expr:
            if not isinstance(node, Load) or node.tensor not in self.bodies:
                return node
            body = self.bodies[node.tensor].at(node.args)
            return body if body.dtype == node.dtype else Map("cast", (body,), node.dtype).with_args((body,))

        rewrite = Rewriter(unrounded, written_out)
        return rewrite(expr)
