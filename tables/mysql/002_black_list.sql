-- Only userid is visible and it is not unique, so INSERT INTO black_list VALUES (42) always succeeds.
CREATE TABLE black_list (
    userid VARCHAR(255) NOT NULL,
    id BIGINT NOT NULL AUTO_INCREMENT INVISIBLE,
    source ENUM('new', 'taken', 'refused', 'adflow') NOT NULL DEFAULT 'new' INVISIBLE,
    changed TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6) INVISIBLE,
    PRIMARY KEY (id),
    KEY by_user (userid, source),
    KEY by_source (source)
) $options COMMENT='adflow 002'
