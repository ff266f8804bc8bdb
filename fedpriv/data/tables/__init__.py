"""Tables: from a file's bytes to named columns, and from columns to a model's inputs.

One person's cell never changes how another's row is read. The header and the declared options
decide the layout, and each row decides its own cells. Rows are consulted only where the bounds
are read from them anyway, and any other guess is one of the table's `caveats`.
"""
