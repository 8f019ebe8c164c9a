"""Our samplers, and what we know of other people's.

Each of ours works out an epoch's whole order from its seed and the epoch's number. So a loader can
hand that order to its workers at once, and can resume in the middle without replaying it.
"""
