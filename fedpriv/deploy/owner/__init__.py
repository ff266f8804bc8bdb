"""What the owner of a node does with its keys, policy and ledger."""
