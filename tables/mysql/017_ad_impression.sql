-- The date and hour are local. A local hour can repeat, so the key has the hour's start in UTC.
CREATE TABLE ad_impression (
    `date` DATE NOT NULL,
    `hour` TINYINT NOT NULL,
    ad_id VARCHAR(255) NOT NULL,
    publisher VARCHAR(255) NOT NULL,
    impression_count BIGINT NOT NULL,
    utc_hour DATETIME NOT NULL,
    PRIMARY KEY (`date`, ad_id, publisher, utc_hour)
) $options COMMENT='adflow 017'
