CREATE TABLE top10_session (
    task_id VARCHAR(64) NOT NULL,
    category_id VARCHAR(255) NOT NULL,
    session_id VARCHAR(255) NOT NULL,
    click_count BIGINT NOT NULL,
    user_id VARCHAR(255) NOT NULL,
    `position` INT NOT NULL,
    PRIMARY KEY (task_id, category_id, `position`)
) $options COMMENT='adflow 012'
