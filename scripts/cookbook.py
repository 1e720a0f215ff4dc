"""Prints docs/cookbook.md."""

import ggml_nd as nd

INTRODUCTION = """# Cookbook

The ten rewrites that ports need most, ready to paste. Each works at every size. With your own sizes,
[`ggml-nd explain`](explain.md) may find a faster plan. `python scripts/cookbook.py` prints this page, and compares each
function with NumPy on ggml first.

The comment above a function is its einops pattern, in PyTorch's order, outermost axis first. ggml lists the same sizes
the other way round, so `b t c` is `ne = [c, t, b]`. A size that `ne` cannot tell, such as a patch size, is a parameter.
The comment after a `ggml_cont` gives the order of the axes in memory after that copy.

Some `if`s only matter when `x` is a view with gaps or reordered dims: those that test `ggml_is_contiguous` or mention
CUDA. They cost nothing otherwise. A branch such as `if (p == 1)` saves a copy at that size.
"""
RECIPES = (
    ("split_heads", "Attention: tokens into heads.", "b t (heads d) -> b heads t d"),
    ("merge_heads", "Attention: heads back into tokens.", "b heads t d -> b t (heads d)"),
    ("split_qkv", "A fused projection into q, k and v, with three = 3.", "b t (three heads d) -> three b heads t d"),
    ("channels_last", "NCHW to NHWC, where PyTorch's axes are wrong for ggml_permute.", "b c h w -> b h w c"),
    ("patchify", "An image into tokens, as in ViT and DiT.", "b c (h p) (w q) -> b (h w) (c p q)"),
    ("unpatchify", "Tokens back into an image.", "b (h w) (c p q) -> b c (h p) (w q)"),
    ("pixel_shuffle", "Depth to space.", "b (c p q) h w -> b c (h p) (w q)"),
    ("pixel_unshuffle", "Space to depth.", "b c (h p) (w q) -> b (c p q) h w"),
    ("window_partition", "Into windows, as in Swin and SAM.", "b (h p) (w q) c -> (b h w) p q c"),
    ("window_reverse", "Windows back into an image.", "(b h w) p q c -> b (h p) (w q) c"),
)

if __name__ == "__main__":
    print(INTRODUCTION, end="")
    for name, purpose, pattern in RECIPES:
        plan = nd.plan_pattern(pattern)
        plan.verify()
        copies = "One copy" if plan.copies == 1 else f"{plan.copies} copies"
        print(f"\n## {name}\n\n{purpose} {copies}.\n\n```c\n{plan.to_c(name)}```")
