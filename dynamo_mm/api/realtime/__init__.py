"""`/v1/realtime`: OpenAI's protocol for live sessions, over a WebSocket."""
