"""What each backend needs of the calls that it gets, on ggml 0.12.0 to 1.0.0. Code for `any` meets every need."""

from __future__ import annotations

from dataclasses import dataclass

from ggml_nd.errors import GgmlNdError

GRID_LIMIT = 65_535
UNLIMITED = 2**63


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    # The tiled copy takes some transposed slices for dense; see cuda_copies.py.
    misreads_slices: bool = False
    # Ops other than copies abort on a view whose offset is no multiple of this many bytes.
    view_alignment: int = 1
    # Products and joins read operands with gaps between rows.
    reads_strided_rows: bool = True
    # Joins, repeats and arithmetic take f16 and bf16.
    has_half_kernels: bool = True
    # ggml_norm subtracts the squared mean from the mean of squares, which gives NaN on a constant row.
    cancels_in_norm: bool = False
    # ggml_step gives 1 at 0, where every other backend gives 0.
    steps_at_zero: bool = False
    has_expm1: bool = True
    # ggml_pad_ext takes widths before an axis, not only after it.
    pads_in_front: bool = True
    # The most that ne[2] and ne[3] may be in a softmax, a norm, a cumulative sum or a product.
    outer_limit: int = UNLIMITED
    # The most that ne[1] to ne[3] may be in ggml_rms_norm.
    rms_limit: int = UNLIMITED
    product_rows: int = UNLIMITED
    # The most that ne[2] and ne[3] may be in a product, where that is less than `outer_limit`.
    product_batch: int = UNLIMITED
    # The most queries in ggml_flash_attn_ext, and the most heads times batch.
    flash_queries: int = UNLIMITED
    flash_batch: int = UNLIMITED
    # The most elements in one plane of ggml_im2col's kernel.
    im2col_taps: int = UNLIMITED
    # Products and attention sum in f16 unless they are asked for f32.
    sums_in_f16: bool = False
    # ggml_norm and ggml_rms_norm leave out a part of some rows; see faults.py.
    drops_from_norms: bool = False
    # A norm is fused wrongly with some of the ops that follow it; see compiler/workarounds.py.
    misfuses_norms: bool = False
    # The most rows and planes that ggml_pad_ext gives, and the widest image that ggml_im2col does.
    image_limit: int = UNLIMITED
    has_conv_3d: bool = True
    # The head sizes of ggml_flash_attn_ext; None for all.
    flash_heads: frozenset[int] | None = None
    # ggml_flash_attn_ext takes a mask that differs by head.
    masks_by_head: bool = True
    # A product whose first operand's rows are no multiple of this many is up to 8 times as slow.
    product_tile: int = 1
    # ggml_gelu_erf calls erff for each element, and a polynomial in a dozen passes is twice as fast.
    has_slow_erf: bool = False
    # The calls may be those of ggml_nd.h, whose kernels also take over the plain form of stock calls.
    has_own_kernels: bool = False

    def has_flash_attention(self, key_size: object, value_size: object) -> bool:
        return self.flash_heads is None or (key_size in self.flash_heads and key_size == value_size)


_CUDA_HEADS = frozenset({40, 64, 72, 80, 96, 112, 128, 256})
_VULKAN_HEADS = frozenset(range(8, 257, 8))

CPU = Target("cpu", product_tile=4, has_slow_erf=True)
NATIVE = Target("cpu", has_conv_3d=False, has_own_kernels=True)  # its 2-d convolutions are far faster
CUDA = Target(
    "cuda",
    misreads_slices=True,
    reads_strided_rows=False,  # its matrix-vector kernel needs even strides
    has_half_kernels=False,
    cancels_in_norm=True,
    outer_limit=GRID_LIMIT,
    image_limit=GRID_LIMIT,
    flash_heads=_CUDA_HEADS,
    flash_batch=GRID_LIMIT,
    masks_by_head=False,  # not on 0.12.0
    sums_in_f16=True,
)
METAL = Target(
    "metal",
    has_half_kernels=False,
    pads_in_front=False,
    product_batch=32_767,
    flash_heads=_CUDA_HEADS | {32, 48},
    flash_queries=GRID_LIMIT,
    im2col_taps=1024,
    drops_from_norms=True,
    misfuses_norms=True,
)
VULKAN = Target(
    "vulkan",
    view_alignment=256,  # the most that a device may ask for
    reads_strided_rows=False,
    has_half_kernels=False,
    cancels_in_norm=True,
    steps_at_zero=True,
    has_expm1=False,
    outer_limit=GRID_LIMIT,
    rms_limit=GRID_LIMIT,
    product_rows=2_097_120,
    has_conv_3d=False,
    flash_heads=_VULKAN_HEADS,
    sums_in_f16=True,
)


def _strictest(name: str, *targets: Target) -> Target:
    heads = [target.flash_heads for target in targets if target.flash_heads is not None]
    return Target(
        name,
        misreads_slices=any(target.misreads_slices for target in targets),
        view_alignment=max(target.view_alignment for target in targets),
        reads_strided_rows=all(target.reads_strided_rows for target in targets),
        has_half_kernels=all(target.has_half_kernels for target in targets),
        cancels_in_norm=any(target.cancels_in_norm for target in targets),
        steps_at_zero=any(target.steps_at_zero for target in targets),
        has_expm1=all(target.has_expm1 for target in targets),
        pads_in_front=all(target.pads_in_front for target in targets),
        image_limit=min(target.image_limit for target in targets),
        outer_limit=min(target.outer_limit for target in targets),
        rms_limit=min(target.rms_limit for target in targets),
        product_rows=min(target.product_rows for target in targets),
        product_batch=min(target.product_batch for target in targets),
        flash_queries=min(target.flash_queries for target in targets),
        flash_batch=min(target.flash_batch for target in targets),
        im2col_taps=min(target.im2col_taps for target in targets),
        sums_in_f16=any(target.sums_in_f16 for target in targets),
        drops_from_norms=any(target.drops_from_norms for target in targets),
        misfuses_norms=any(target.misfuses_norms for target in targets),
        has_conv_3d=all(target.has_conv_3d for target in targets),
        flash_heads=frozenset.intersection(*heads),
        masks_by_head=all(target.masks_by_head for target in targets),
        product_tile=max(target.product_tile for target in targets),
    )


ANY = _strictest("any", CPU, CUDA, METAL, VULKAN)
TARGETS = {target.name: target for target in (ANY, CPU, CUDA, VULKAN, METAL)}


def target_named(name: object) -> Target:
    if (target := TARGETS.get(str(name).strip().lower())) is None:
        raise GgmlNdError(f"unknown target {name!r}; choose from {', '.join(TARGETS)}")
    return target
