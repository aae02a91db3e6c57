"""Pipeline parallelism, as a rewrite of a traced call.

The call is traced for the whole batch and for one microbatch. Comparing the two traces shows which
tensors have rows. Runs of blocks are then replaced by a loop over the microbatch's version of them.
"""
