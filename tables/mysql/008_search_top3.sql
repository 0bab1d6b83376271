CREATE TABLE search_top3 (
    `date` DATE NOT NULL,
    keyword VARCHAR(255) NOT NULL,
    uv BIGINT NOT NULL,
    `position` INT NOT NULL,
    PRIMARY KEY (`date`, `position`)
) $options COMMENT='adflow 008'
