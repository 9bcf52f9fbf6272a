"""The one owner of a parameter: its storage, its GEMM operands, where its gradient goes, and its shard.

A layer asks it for an operand and hands it the two factors of a gradient. It need not know whether the
weight is whole or sharded, nor whether the optimizer wants the gradient in full or projected.
"""

import abc
import contextlib
import enum
import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor, nn

from galore_fp8.kernels.fp8.coded import CodedMatrix, decode_into
from galore_fp8.kernels.fp8.forms import Form, Forms, Operand
from galore_fp8.kernels.fp8.quantize import quantize_into
from galore_fp8.kernels.fp8.quantized import BLOCK, SQUARE_BLOCK
from galore_fp8.kernels.language import round_up
from galore_fp8.ops.operands import Underflow, add_product, product

Stored = Tensor | CodedMatrix


class Role(enum.Enum):
    EMBEDDING = enum.auto()
    MATRIX = enum.auto()  # of attention or an MLP
    EXPERTS = enum.auto()  # a stack of such matrices
    ROUTER = enum.auto()
    HEAD = enum.auto()
    OTHER = enum.auto()  # a norm's weight, or a bias

    @property
    def is_matrix(self) -> bool:
        """Whether FP8, low ranks and 8-bit storage are for it."""
        return self in (Role.MATRIX, Role.EXPERTS)


class Stripe(NamedTuple):
    """Says that a basis ends in vectors of the identity, so that FP8 backward may copy and not multiply.

    Attributes:
        basis: The vectors before them, as a view.
        width: How many they are.
        start: An int32 scalar: the first coordinate that they pick. The others follow, and wrap around.
    """

    basis: Tensor
    width: int
    start: Tensor


@dataclass(eq=False)
class Subspace:
    """What an optimizer wants of the gradient G of a weight [out, in]: Pᵀ G Qᵀ, added to `grad`.

    A side without a basis is not projected. The optimizer owns the tensors and changes them only in
    place, so a CUDA graph of backward stays valid across refreshes.

    Attributes:
        grad: R, contiguous. None as long as backward does not project.
        left: P [out, r], or None.
        right: Q [r, in], or None.
        stripe: Of the one basis. Only where its two parts, its length and the start are multiples of 128.
        refresh_due: The coming step finds new bases, so backward forms all of G, in `param.grad`. This must
            not change between a forward pass and its backward.
        paused: Backward forms no gradient at all.
        receive: Takes each micro-batch's gradient, which then is not added to `grad`.
    """

    grad: Tensor | None = None
    left: Tensor | None = None
    right: Tensor | None = None
    stripe: Stripe | None = None
    refresh_due: bool = False
    paused: bool = False
    receive: Callable[[Tensor], None] | None = None


@dataclass(eq=False)
class Shard(abc.ABC):
    """One rank's part of a weight of shape `whole`: `length` of its rows or columns, from `start` on.

    A low-rank weight is cut along the dimension that is not projected. Then R and the moments are cut in
    the same way, every rank has the whole basis, and projecting and updating need no other rank. A stack of
    experts is cut between them, and their bases with it.
    """

    whole: torch.Size
    dim: int
    start: int
    length: int

    @abc.abstractmethod
    def gather(self) -> Stored:
        """The whole weight."""

    @abc.abstractmethod
    def join(self, part: Tensor) -> Tensor:
        """The whole of a tensor that is cut as the weight is."""

    @abc.abstractmethod
    def scatter(self, gradient: Tensor, total: Tensor) -> None:
        """By the end of the step, add this rank's part of the sum of all ranks' `gradient` to `total`."""

    @abc.abstractmethod
    def sum(self, tensor: Tensor) -> Tensor:
        """Add a tensor up over the ranks, in place, and return it."""

    def norm(self, norms: Tensor) -> Tensor:
        """From the L2 norms of this rank's parts, those of the wholes. fp64 keeps the squares in range."""
        return self.sum(norms.double().square()).sqrt().to(norms.dtype)


class Weight:
    """Get it with `Weight.of`. It lives for as long as a model or an optimizer holds it.

    Attributes:
        param: The storage: all of the weight, or this rank's `shard` of it.
        coded: The storage instead, if that is in 8 bits. `param` then has only the shape, the `.grad` and the
            dtype of gradients: it is one NaN, repeated, so that whatever reads it by mistake shows.
        name, role: Set by the model that lists it.
        subspace: Set by an optimizer that wants backward to project.
        before_gradient: Called before backward adds to the subspace's R.
        underflow: Set while a diagnostic counts what this weight's GEMMs read.
    """

    _living: ClassVar[MutableMapping[int, "Weight"]] = weakref.WeakValueDictionary()

    def __init__(self, param: Tensor) -> None:
        self.param, self.name, self.role = param, "", Role.OTHER
        self.coded: CodedMatrix | None = None
        self.shard: Shard | None = None
        self.subspace: Subspace | None = None
        self.before_gradient: Callable[[], None] | None = None
        self.underflow: Underflow | None = None
        self._kept: dict[Hashable, Forms] | None = None

    @classmethod
    def of(cls, param: Tensor, name: str = "", role: Role | None = None) -> "Weight":
        weight = cls._living.get(id(param))
        if weight is None:
            weight = cls._living[id(param)] = cls(param)
        if role is not None:
            weight.name, weight.role = name, role
        return weight

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy is tied to no optimizer.
        return Weight.of, (self.param, self.name, self.role), {"coded": self.coded}

    # Storage.

    @property
    def shape(self) -> torch.Size:
        """Of the whole weight."""
        return self.param.shape if self.shard is None else self.shard.whole

    @property
    def stored(self) -> Stored:
        return self.param if self.coded is None else self.coded

    @property
    def nbytes(self) -> int:
        return self.param.nbytes if self.coded is None else self.coded.codes.nbytes + self.coded.scales.nbytes

    def use_8_bits(self) -> None:
        """Choose that storage for a matrix or stack on the meta device. Only `operand` can then read it."""
        assert self.param.is_meta and self.param.dim() >= 2
        self.coded = CodedMatrix.zeros(self.shape, "meta")

    def allocate(self, device: torch.device | str) -> None:
        """Give the parameter empty storage on `device`. It stays the same object, so ties hold."""
        outline = self._own_part(self.param.new_empty(self.shape, device="meta"))
        if self.coded is None:
            storage = torch.empty_like(outline, device=device)
        else:
            self.coded = CodedMatrix.zeros(outline.shape, device)
            storage = outline.new_full((), torch.nan, device=device).expand(outline.shape)
        torch.utils.swap_tensors(self.param, nn.Parameter(storage, self.param.requires_grad))

    @torch.no_grad()
    def fill(self, whole: Tensor) -> None:
        if self.coded is None:
            self.param.copy_(self._own_part(whole))
        else:
            self.coded.store(self._own_part(whole))

    @torch.no_grad()
    def peak(self) -> Tensor:
        """The largest magnitude here, or in 8 bits a close bound on it. It is NaN if any value is."""
        if self.coded is not None:
            return self.coded.scales.max() * 127
        return torch.stack(self.param.aminmax()).abs().max().float()

    def value(self) -> Tensor:
        """The whole weight, for an op that leaves its gradient to autograd."""
        assert self.coded is None
        return self.param if self.shard is None else _Gathered.apply(self, self.param)

    def _whole(self) -> Stored:
        return self.stored if self.shard is None else self.shard.gather()

    def _whole_basis(self, basis: Tensor) -> Tensor:
        return basis if self.shard is None or basis.dim() == 2 else self.shard.join(basis)

    def _own_part(self, whole: Tensor) -> Tensor:
        shard = self.shard
        return whole if shard is None else whole.narrow(shard.dim, shard.start, shard.length)

    # Operands.

    def operand(
        self,
        sources: Sequence["Weight | Tensor"],
        width: int,
        form: Form,
        dtype: torch.dtype | None,
        later: Form = Form.NONE,
    ) -> Operand:
        """`sources` one above the other, padded with zeros to `width` columns, by rows or by columns.

        Args:
            sources: This weight and those that share its GEMM, or their bases.
            dtype: None for FP8 in 128×128 blocks.
            later: A form that will be asked for too. Under `keeping_operands` it comes from the same pass.
        """
        key = (*map(id, sources), width, dtype)
        copy = None if self._kept is None else self._kept.get((key, form))
        if copy is None:
            matrices = [x._whole() if isinstance(x, Weight) else self._whole_basis(x) for x in sources]
            copy = _stack(matrices, width, form if self._kept is None else form | later, dtype)
            if self._kept is not None:
                self._kept |= {(key, each): copy for each in form | later}
        return copy.by_rows() if form == Form.ROWS else copy.by_columns()

    # Gradients.

    @property
    def learns(self) -> bool:
        """Whether the coming backward forms a gradient for it."""
        return self.param.requires_grad and not (self.subspace is not None and self.subspace.paused)

    @property
    def projection(self) -> Subspace | None:
        """The subspace that the coming backward adds to, or None if it forms the full gradient."""
        return None if self.subspace is None or self.subspace.refresh_due else self.subspace

    @property
    def open_gradient(self) -> Tensor | None:
        """A `.grad` to add to, which saves a pass over it. None if a hook waits to see what is added."""
        param = self.param
        is_watched = param._backward_hooks or param._post_accumulate_grad_hooks
        return param.grad if param.is_leaf and not is_watched else None

    def add_gradient(
        self,
        outputs: Operand,
        inputs: Operand,
        projection: Subspace | None,
        in_place: bool,
        groups: Tensor | None = None,
    ) -> Tensor | None:
        """Take the gradient `outputs @ inputs.T`, whose factors are projected as `projection` says.

        Returns it if it is autograd's to deliver. With `in_place`, a full one goes to any `open_gradient`.
        For the `groups` of a stack of experts, see `product`.
        """
        param = self.param
        total = None if projection is None else projection.grad
        if total is not None and self.before_gradient is not None:
            self.before_gradient()
        if projection is not None and projection.receive is not None:
            projection.receive(product(outputs, inputs, param.dtype, groups=groups))
            return None
        if self.shard is not None:
            self._scatter(product(outputs, inputs, param.dtype, groups=groups), total)
            return None
        if total is None and in_place:
            total = self.open_gradient
        if total is None:
            return product(outputs, inputs, param.dtype, groups=groups)
        add_product(total, outputs, inputs, groups)
        return None

    def _scatter(self, gradient: Tensor, total: Tensor | None = None) -> None:
        assert self.shard is not None
        if total is None:
            if self.param.grad is None:
                self.param.grad = torch.zeros_like(self.param)
            total = self.param.grad
        self.shard.scatter(gradient, total)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Weight, param: Tensor) -> Tensor:
        ctx.weight = weight
        return cast(Tensor, weight._whole()).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.weight._scatter(gradient)
        return None, None


@contextlib.contextmanager
def keeping_operands(weights: Sequence[Weight]) -> Iterator[None]:
    """Inside, each weight is quantized once. Open it around one step's micro-batches, and change no weight.

    The scope is explicit because nothing tells us when a weight changes: fused optimizers and writes
    through `.data` leave its `_version` as it was. It holds two bytes for each FP8 weight.
    """
    for weight in weights:
        weight._kept = {}
    try:
        yield
    finally:
        for weight in weights:
            weight._kept = None


@contextlib.contextmanager
def watching_underflow(weights: Sequence[Weight]) -> Iterator[Underflow]:
    """Count underflows in the passes inside. Slow, since every FP8 tensor is also written unquantized."""
    underflow = Underflow()
    for weight in weights:
        weight.underflow = underflow
    try:
        yield underflow
    finally:
        for weight in weights:
            weight.underflow = None


def stack_starts(matrices: Sequence[Weight | Stored]) -> list[int]:
    """The row where each matrix begins in their stack, then its height. No block spans two matrices."""
    if len(matrices) == 1:
        return [0, matrices[0].shape[-2]]
    return [0, *accumulate(round_up(matrix.shape[0], BLOCK) for matrix in matrices)]


def _stack(matrices: Sequence[Stored], width: int, wanted: Form, dtype: torch.dtype | None) -> Forms:
    starts, first = stack_starts(matrices), matrices[0]
    shape = torch.Size((*first.shape[:-2], starts[-1], width))
    like = first if isinstance(first, Tensor) else first.codes
    if dtype is None:
        copy = Forms.empty(shape, wanted, like, SQUARE_BLOCK)
        for matrix, start, end in zip(matrices, starts, starts[1:], strict=False):
            part = copy if len(matrices) == 1 else copy.narrow(0, start, end - start)
            if isinstance(matrix, Tensor):
                quantize_into(matrix, part)
            else:
                decode_into(matrix, part)
        return copy
    if isinstance(first, Tensor) and first.shape == shape:
        return Forms(first.detach().to(dtype))
    is_padded = sum(matrix.shape.numel() for matrix in matrices) < shape.numel()
    plain = (torch.zeros if is_padded else torch.empty)(shape, dtype=dtype, device=like.device)
    for matrix, start in zip(matrices, starts, strict=False):
        values = plain[..., start : start + matrix.shape[-2], : matrix.shape[-1]]
        if isinstance(matrix, Tensor):
            values.copy_(matrix)
        else:
            decode_into(matrix, Forms(values))
    return Forms(plain)
