def is_first_process(): return True
def from_first(label, f): return f()
