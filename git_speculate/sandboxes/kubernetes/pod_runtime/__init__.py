"""The programs that run in the cluster, and the code that the coordinator shares with them.

Each pod's manifest embeds them and sandboxes/relay.py. So they import nothing else of ours, use
only the standard library, and must run on Python 3.8.

`recover` can connect to a pod that an earlier release started. So the wire format is stable: the
framing, the paths in rpc.py, the method and parameter names of requests, and `EntryKind`.
"""
