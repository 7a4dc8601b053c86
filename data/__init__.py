"""Problems and traces, and how they become text, tokens and packed rows."""
