"""What passes may ask about a program. Nothing here changes the IR's meaning, and each question has one answer."""
