"""The N-d graph: values of any rank, the ops that compute them, and the analyses of those."""
