"""An MCP host core that stays up, keeps an audit log and replays its connection bugs."""
