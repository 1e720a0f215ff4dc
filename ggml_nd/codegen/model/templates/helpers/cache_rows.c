// The filled part of a cache, as a view of [row, heads, length, batch]. The cache itself has each head's rows together.
$head
    return ggml_view_4d(ctx, cache, cache->ne[0], cache->ne[2], length, cache->ne[3], cache->nb[2], cache->nb[1], cache->nb[3], 0);
}
