pick = place = last_writers = None
