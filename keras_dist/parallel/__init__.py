"""The techniques that change how a step computes, one in each module."""
