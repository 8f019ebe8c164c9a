"""What every package needs: arguments, messages, random generators and the system.

`arguments` checks what users pass, `messages` words what they are told, and `progress` draws bars.
`generators` handles random generators, and `seeding` derives their seeds. `systems`, `resources`
and `accelerators` ask the machine. `dispatch` keeps the extension points, and `versions` refuses
frameworks that are too old. The private names that we use of other code are all in
`torch_internals`, `seqtools_views` and `stdlib`.
"""
