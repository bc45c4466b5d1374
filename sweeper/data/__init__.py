"""From files to tokens: rows, then texts, then examples, then a study's sample."""
