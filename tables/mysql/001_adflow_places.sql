-- How far each shard's results are written. A row moves in the same transaction as the results.
CREATE TABLE adflow_places (
    app_id VARCHAR(200) NOT NULL,
    epoch VARCHAR(64) NOT NULL,
    topic VARCHAR(16) NOT NULL,
    shard INT NOT NULL,
    next_offset BIGINT NOT NULL,
    stamp VARCHAR(32) NOT NULL,
    PRIMARY KEY (app_id, epoch, topic, shard)
) $options COMMENT='adflow 001'
