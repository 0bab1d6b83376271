CREATE TABLE tmp_advclick_count (
    `date` DATE NOT NULL,
    userid VARCHAR(255) NOT NULL,
    advid VARCHAR(255) NOT NULL,
    click_count BIGINT NOT NULL,
    PRIMARY KEY (`date`, userid, advid)
) $options COMMENT='adflow 003'
