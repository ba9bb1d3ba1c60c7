"""The tables. A store of version N has had the first N scripts, so a released one never changes."""

MIGRATIONS = [
    """
    -- Everything that is stored is an entry. What refers to one goes when it does.
    CREATE TABLE entries (
        rowid INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
        tenant TEXT NOT NULL, created_at REAL NOT NULL, expires_at REAL
    );
    CREATE INDEX entries_by_owner ON entries (kind, tenant);
    CREATE INDEX entries_by_expiry ON entries (expires_at) WHERE expires_at IS NOT NULL;

    -- Equal bytes are held once for a kind and tenant. Without content, they are in files/DIGEST.
    CREATE TABLE blobs (
        rowid INTEGER PRIMARY KEY, digest TEXT NOT NULL, kind TEXT NOT NULL, tenant TEXT NOT NULL,
        size INTEGER NOT NULL, content BLOB, UNIQUE (digest, kind, tenant)
    );
    CREATE TABLE parts (
        rowid INTEGER PRIMARY KEY, id TEXT NOT NULL REFERENCES entries (id) ON DELETE CASCADE,
        name TEXT NOT NULL, blob INTEGER NOT NULL REFERENCES blobs, UNIQUE (id, name)
    );
    CREATE INDEX parts_by_blob ON parts (blob);
    CREATE INDEX output_items ON parts (name) WHERE name GLOB 'output/*';

    -- What each tenant holds of each kind. The constants are about what SQLite spends on a row.
    CREATE TABLE shares (
        kind TEXT NOT NULL, tenant TEXT NOT NULL, weight REAL NOT NULL,
        bytes INTEGER NOT NULL DEFAULT 0, file_bytes INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (kind, tenant)
    ) WITHOUT ROWID;
    CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN
        UPDATE shares SET bytes = bytes + 512 WHERE (kind, tenant) = (new.kind, new.tenant);
    END;
    CREATE TRIGGER entry_removed AFTER DELETE ON entries BEGIN
        UPDATE shares SET bytes = bytes - 512 WHERE (kind, tenant) = (old.kind, old.tenant);
    END;
    CREATE TRIGGER blob_added AFTER INSERT ON blobs BEGIN
        UPDATE shares SET bytes = bytes + new.size + 256,
            file_bytes = file_bytes + new.size * (new.content IS NULL)
        WHERE (kind, tenant) = (new.kind, new.tenant);
    END;
    CREATE TRIGGER blob_removed AFTER DELETE ON blobs BEGIN
        UPDATE shares SET bytes = bytes - old.size - 256,
            file_bytes = file_bytes - old.size * (old.content IS NULL)
        WHERE (kind, tenant) = (old.kind, old.tenant);
    END;
    CREATE TRIGGER part_added AFTER INSERT ON parts BEGIN
        UPDATE shares SET bytes = bytes + 160
        WHERE (kind, tenant) = (SELECT kind, tenant FROM blobs WHERE rowid = new.blob);
    END;
    CREATE TRIGGER part_removed AFTER DELETE ON parts BEGIN
        UPDATE shares SET bytes = bytes - 160
        WHERE (kind, tenant) = (SELECT kind, tenant FROM blobs WHERE rowid = old.blob);
        DELETE FROM blobs
        WHERE rowid = old.blob AND NOT EXISTS (SELECT 1 FROM parts WHERE blob = old.blob);
    END;
    CREATE TRIGGER share_emptied AFTER UPDATE OF bytes ON shares WHEN new.bytes = 0 BEGIN
        DELETE FROM shares WHERE (kind, tenant) = (new.kind, new.tenant);
    END;

    -- What the server knows of itself, as JSON.
    CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    INSERT INTO notes VALUES ('identity', '"' || lower(hex(randomblob(16))) || '"');
    """,
    """
    CREATE TABLE files (id TEXT PRIMARY KEY REFERENCES entries (id) ON DELETE CASCADE, reply TEXT);

    -- A batch has a caller until nothing is left to do for it.
    CREATE TABLE batches (
        id TEXT PRIMARY KEY REFERENCES entries (id) ON DELETE CASCADE,
        reply TEXT NOT NULL, caller TEXT, output_seconds INTEGER NOT NULL
    );
    CREATE TABLE batch_lines (
        id TEXT REFERENCES batches ON DELETE CASCADE, number INTEGER, turn INTEGER NOT NULL,
        start INTEGER NOT NULL, size INTEGER NOT NULL, request_id TEXT NOT NULL,
        custom_id TEXT NOT NULL, PRIMARY KEY (id, number), UNIQUE (id, turn)
    );
    CREATE TABLE batch_results (
        id TEXT REFERENCES batches ON DELETE CASCADE, number INTEGER, has_failed INTEGER NOT NULL,
        result BLOB NOT NULL, PRIMARY KEY (id, number)
    );
    """,
]
