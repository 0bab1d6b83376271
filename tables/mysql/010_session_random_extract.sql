-- Keyed by position, since two users can share a session id.
CREATE TABLE session_random_extract (
    task_id VARCHAR(64) NOT NULL,
    session_id VARCHAR(255) NOT NULL,
    start_time DATETIME NOT NULL,
    search_keywords MEDIUMTEXT NOT NULL,
    click_category_ids MEDIUMTEXT NOT NULL,
    user_id VARCHAR(255) NOT NULL,
    `position` INT NOT NULL,
    PRIMARY KEY (task_id, `position`)
) $options COMMENT='adflow 010'
