"""Building blocks of the format plugins: tokenizers, expression evaluation, and network construction and export."""
