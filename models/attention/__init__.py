"""Tree attention, in which a token sees its ancestors and not its siblings."""
