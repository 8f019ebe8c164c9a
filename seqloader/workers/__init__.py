"""Computing a sequence's items ahead of time, on processes, threads or a cluster.

There are three layers. The `Executor` starts an epoch, in the training process or on a pool. The
`Scheduler` sends that pool its jobs, by a policy, and delivers the results. A `WorkerPool` is the
running workers and their faults. `jobs.py` has what passes between these and the stages, and the
other modules serve the process pool: its messages, its shared memory and its signals.
"""
