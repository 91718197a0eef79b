PRAGMA user_version = 2;
CREATE TABLE chats (
        id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL, title TEXT NOT NULL, model TEXT NOT NULL,
        model_path TEXT NOT NULL, options TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL);
CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE,
        role TEXT NOT NULL, created REAL NOT NULL, model TEXT NOT NULL, finished TEXT NOT NULL,
        text TEXT NOT NULL, reasoning TEXT NOT NULL, attachments TEXT NOT NULL);
CREATE INDEX messages_by_chat ON messages (chat);
CREATE VIRTUAL TABLE words USING fts5 (body, tokenize = 'unicode61 remove_diacritics 2');
CREATE TRIGGER forget_words AFTER DELETE ON messages BEGIN DELETE FROM words WHERE rowid = old.id; END;
CREATE TABLE branches (
        message INTEGER PRIMARY KEY, parent INTEGER, is_passed_over INTEGER NOT NULL, origin TEXT NOT NULL);
CREATE TRIGGER forget_branch AFTER DELETE ON messages BEGIN DELETE FROM branches WHERE message = old.id; END;
CREATE TABLE personas (key TEXT PRIMARY KEY, name TEXT NOT NULL, options TEXT NOT NULL);
INSERT INTO chats (id, name, title, model, model_path, options, created, updated) VALUES (1, '', 'How hot is a 窯?', 'owner/Example:Q8_0', '/models/m.gguf', '{"system":"Be brief.","sampling":{},"reasoning":null}', 1767225600.0, 1767225606.0);
INSERT INTO messages (id, chat, role, created, model, finished, text, reasoning, attachments) VALUES (1, 1, 'user', 1767225600.0, '', 'null', 'How hot is a 窯?', '', '[{"name":"docs/firing.pdf","text":"[Page 1]\ncone 6","detail":"1 page","source":"docs/"}]');
INSERT INTO messages (id, chat, role, created, model, finished, text, reasoning, attachments) VALUES (2, 1, 'assistant', 1767225601.0, 'owner/Example:Q8_0', '{"type":"Finished","stop_reason":"end_of_turn","prompt_tokens":100,"cached_tokens":10,"generated_tokens":20,"prefill_tps":900.0,"decode_tps":50.0,"ttft_s":0.1,"distinct_experts":null,"tokens_per_step":null,"draft_acceptance":null,"expert_hit_rate":null,"missed_bytes_per_token":null,"expert_held_share":null}', 'About 1,220 °C 🔥', 'Cone 6, so…', '[]');
INSERT INTO messages (id, chat, role, created, model, finished, text, reasoning, attachments) VALUES (3, 1, 'assistant', 1767225602.0, 'owner/Example:Q8_0', 'null', 'About 1,240 °C', '', '[]');
INSERT INTO messages (id, chat, role, created, model, finished, text, reasoning, attachments) VALUES (4, 1, 'assistant', 1767225603.0, 'owner/Example:Q8_0', '{"type":"Finished","stop_reason":"end_of_turn","prompt_tokens":100,"cached_tokens":10,"generated_tokens":20,"prefill_tps":900.0,"decode_tps":50.0,"ttft_s":0.1,"distinct_experts":null,"tokens_per_step":null,"draft_acceptance":null,"expert_hit_rate":null,"missed_bytes_per_token":null,"expert_held_share":null}', 'Very.', '', '[]');
INSERT INTO messages (id, chat, role, created, model, finished, text, reasoning, attachments) VALUES (5, 1, 'summary', 1767225604.0, 'owner/Example:Q8_0', '{"type":"Finished","stop_reason":"end_of_turn","prompt_tokens":100,"cached_tokens":10,"generated_tokens":20,"prefill_tps":900.0,"decode_tps":50.0,"ttft_s":0.1,"distinct_experts":null,"tokens_per_step":null,"draft_acceptance":null,"expert_hit_rate":null,"missed_bytes_per_token":null,"expert_held_share":null}', 'A kiln reaches 1,240 °C.', '', '[]');
INSERT INTO messages (id, chat, role, created, model, finished, text, reasoning, attachments) VALUES (6, 1, 'user', 1767225605.0, '', 'null', 'And this one?', '', '[{"name":"kiln.png","text":"","detail":"image, 2x1","image":"iVBORw0KGgoAAAANSUhEUgAAAAIAAAABCAIAAAB7QOjdAAAAD0lEQVR4nGP8z8DAwMAAAAYIAQHLR3Z1AAAAAElFTkSuQmCC"}]');
INSERT INTO messages (id, chat, role, created, model, finished, text, reasoning, attachments) VALUES (7, 1, 'assistant', 1767225606.0, 'owner/Example:Q8_0', '{"type":"Finished","stop_reason":"end_of_turn","prompt_tokens":100,"cached_tokens":10,"generated_tokens":20,"prefill_tps":900.0,"decode_tps":50.0,"ttft_s":0.1,"distinct_experts":null,"tokens_per_step":null,"draft_acceptance":null,"expert_hit_rate":null,"missed_bytes_per_token":null,"expert_held_share":null}', 'It is red hot.', '', '[]');
INSERT INTO branches (message, parent, is_passed_over, origin) VALUES (1, NULL, 0, '');
INSERT INTO branches (message, parent, is_passed_over, origin) VALUES (2, 1, 1, '');
INSERT INTO branches (message, parent, is_passed_over, origin) VALUES (3, 1, 0, 'edited');
INSERT INTO branches (message, parent, is_passed_over, origin) VALUES (4, 1, 1, '');
INSERT INTO branches (message, parent, is_passed_over, origin) VALUES (5, 3, 0, '');
INSERT INTO branches (message, parent, is_passed_over, origin) VALUES (6, 5, 0, '');
INSERT INTO branches (message, parent, is_passed_over, origin) VALUES (7, 6, 0, 'continued');
INSERT INTO personas (key, name, options) VALUES ('potter', 'Potter', '{"system":"Be brief.","sampling":{"temperature":0.2},"reasoning":false}');
INSERT INTO words (rowid, body) VALUES (1, 'How hot is a 窯?
docs/firing.pdf
[Page 1]
cone 6');
INSERT INTO words (rowid, body) VALUES (2, 'About 1,220 °C 🔥');
INSERT INTO words (rowid, body) VALUES (3, 'About 1,240 °C');
INSERT INTO words (rowid, body) VALUES (4, 'Very.');
INSERT INTO words (rowid, body) VALUES (5, 'A kiln reaches 1,240 °C.');
INSERT INTO words (rowid, body) VALUES (6, 'And this one?
kiln.png
');
INSERT INTO words (rowid, body) VALUES (7, 'It is red hot.');
