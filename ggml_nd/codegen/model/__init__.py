"""A whole model as C: a struct and a function for each class of module, and loops for repeated blocks.

Each module's calls are first written out as statements of its own. Modules whose statements line up share a function,
and each number in it is an expression that gives every one of them its own value. So sharing cannot change a call.
"""
