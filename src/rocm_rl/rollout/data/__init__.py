"""Turns a user's data file into tokenised prompts, or into conversations for SFT.

Start at `dataset.py`, which checks and orders the rows, and at `prompts.py`, which makes one row's
prompt. They use the rest in three steps:

1. File -> rows. `rows.py` is the entry. `formats.py` picks a reader: JSONL, `json_documents.py`,
   `tables.py` or `parquet.py`.
2. Row -> messages, label, metadata and tools: `fields.py`, with `messages.py` and `cells.py`.
3. Messages -> tokens: `chat.py` applies the chat template, `conversations.py` builds SFT's tokens
   and loss mask, and `lengths.py` finds the prompts that are too long.

A message with images has a list of parts as its content, and any other has text. `image_parts.py`
and `image_column.py` find the images, and `image_reader.py` loads them and places their tokens.
"""
