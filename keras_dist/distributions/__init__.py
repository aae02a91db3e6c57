"""The policies. Each answers: which layout does this variable, batch or output get?"""
