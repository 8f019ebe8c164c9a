"""All that we know of other frameworks and libraries, their private names included.

Nothing else imports these modules. Each is loaded by `adopt`, by Lightning's entry point, or as a
plugin when one of its library's objects turns up, and registers on the core's singledispatch
functions. torchvision has `vision/` to itself.
"""
