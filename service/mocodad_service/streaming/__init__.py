"""Camera websockets: sessions, camera ownership, and the engine that processes their messages."""
