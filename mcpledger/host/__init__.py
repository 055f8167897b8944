"""The host: `Host` is the public class, `Components` lists its parts, and `Calls` is the path of a call."""
